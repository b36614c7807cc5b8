  max_unproven_drop: 0.10         # exit 3 unless a drop of more than 10 points overall is ruled out
  block_any_slice: 0.25           # a shown drop of 25 points blocks in any slice, critical or not
  max_drift: 0.05                 # block a shown drop of 5 points from the best model ever promoted
