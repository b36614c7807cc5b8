# A source is a checkpoint's folder, a Hub id, a GGUF file, a server's URL or a file of recorded outputs.
models:
  prod:      {source: HuggingFaceTB/SmolLM2-135M-Instruct}
  candidate: {source: HuggingFaceTB/SmolLM2-360M-Instruct}

