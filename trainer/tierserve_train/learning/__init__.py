"""From a batch to an update of the weights, with no files involved."""
