models:
  old: {source: old.jsonl}
  new: {source: new.jsonl}
tasks:
  orders: {data: orders}
gate:
  baseline: old
  max_drift: 0.05
  floors: {score: 1.0}
