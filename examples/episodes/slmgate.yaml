models:
  granite: {source: ibm-granite/granite-4.0-350m}

tasks:
  orders:
    data: orders.jsonl
    system: You help customers. First call find_order. Then call cancel_order with the id that it returns.
    decoding: {max_tokens: 64}
    # These tools touch only their state, so they may run without bubblewrap.
    episode: {score: state, max_steps: 4, execute: {file: shop.py, sandbox: auto}}
