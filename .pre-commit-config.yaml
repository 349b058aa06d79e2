# The checks of .ci/run that need no tests, with the tools that `pip install -e ".[lint]"` put in .venv.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format
        language: system
        types: [python]
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy kvcalib cli
        language: system
        files: ^(kvcalib/|cli/|pyproject\.toml)
        pass_filenames: false
      - id: lint-imports
        name: import contracts
        entry: .ci/lint-imports
        language: system
        files: ^(kvcalib/|cli/|pyproject\.toml)
        pass_filenames: false
