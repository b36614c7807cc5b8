models:
  prod:  {source: HuggingFaceTB/SmolLM2-360M-Instruct}
  small: {source: HuggingFaceTB/SmolLM2-135M-Instruct}
  # `slmgate demo --gguf` builds these two from `small`.
  small-f16: {source: models/small.F16.gguf}
  small-q2:  {source: models/small.Q2_K.gguf}

