models:
  granite: {source: ibm-granite/granite-4.0-350m}

tasks:
  orders:
    data: orders.jsonl
    system: You help customers. Make exactly one tool call at a time, and wait for its result. Never guess an order id.
    decoding: {max_tokens: 64}
    episode: {score: state, max_steps: 4, execute: {file: shop.py}}
