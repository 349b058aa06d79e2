# Rows of up to 32,768 tokens, for a model that will serve long prompts. Give it long documents.
#   kvcalib calibrate MODEL -o DIR --recipe long-context --data documents.jsonl
# For a model with a shorter context, add --max-length.
samples: 32
max_length: 32768
