"""The canary: public benchmarks from lm-evaluation-harness, paired like any other task."""
