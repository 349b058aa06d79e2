"""What an engine's release does with a checkpoint, predicted without starting it.

`judge` is the way in. `layout` asks it which names and config to write.
"""

from .judgement import Judgement, engine_specs, judge

__all__ = ["Judgement", "engine_specs", "judge"]
