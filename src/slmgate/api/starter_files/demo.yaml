models:
  prod:  {source: HuggingFaceTB/SmolLM2-360M-Instruct}
  small: {source: HuggingFaceTB/SmolLM2-135M-Instruct}
  # `slmgate demo --gguf` builds these two from `small`.
  small-f16: {source: models/small.F16.gguf}
  small-q4:  {source: models/small.Q4_K_M.gguf}

