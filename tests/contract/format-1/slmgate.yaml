models:
  old: {source: old.jsonl}
  new: {source: new.jsonl}
tasks:
  orders: {data: orders}
gate:
  baseline: old
