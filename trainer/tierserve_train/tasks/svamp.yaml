# SVAMP (Patel, Bhattamishra and Goyal, arXiv:2103.07191), which the harness lacks.
# An answer is right if greedy decoding would write it. The full stop keeps 51 from passing for 5.
task: svamp
dataset_path: ChilleD/SVAMP
output_type: loglikelihood
training_split: train
test_split: test
doc_to_text: "Question: {{Body}} {{Question}}\nAnswer:"
doc_to_target: " {{'%.12g' | format(Answer | float)}}."
target_delimiter: ""
metric_list:
  - metric: acc
    aggregation: mean
    higher_is_better: true
metadata:
  version: 1.0
