gate: {baseline: old.jsonl}
