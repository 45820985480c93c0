"""The paper's downstream tasks, through lm-evaluation-harness."""
