"""What the verbs return and the reports show. Field names are the keys of the JSON output."""
