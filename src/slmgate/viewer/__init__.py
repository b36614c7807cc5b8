"""`slmgate view`: a local web app to browse runs, compare them, label and decide."""
