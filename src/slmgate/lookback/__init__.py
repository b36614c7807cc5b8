"""Looking back at stored runs: listing, history, bisection, queries, exports and packs."""
