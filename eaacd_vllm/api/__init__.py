"""All that runs in the API process: start-up refusals, admission, our routes and metrics."""
