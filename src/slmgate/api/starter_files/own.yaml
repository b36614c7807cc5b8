# A source is a checkpoint's folder, a Hub id, a GGUF file, a server's URL or a file of recorded outputs.
models:
  $prod

tasks:
  $task:
    data: $data
    columns: $columns
    $scorers
    # Give the model what it gets in production:
    # system: Answer in one word.
    # prompt: "Question: {{ input }}"
    # decoding: {max_tokens: 64}

suites:
  fast: {tasks: [$task], limit: 300}
  full: {tasks: [$task], split: all}

gate:
  $baseline
  critical: $critical  # slices that are held to `max_drop`, beside `overall`
  max_drop: 0.02
