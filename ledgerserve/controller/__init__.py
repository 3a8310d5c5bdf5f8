"""One for each served model: the schedulers' client, the queue's bound, dispatch, health, memory and metrics."""
