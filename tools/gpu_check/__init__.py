"""`make gpu-check`: everything that needs a GPU, in one offline run with a time limit."""
