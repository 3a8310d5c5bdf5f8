"""`--tokenizer-worker-num`: child processes that each run a whole front end, on the main process's controllers."""
