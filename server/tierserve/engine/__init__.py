"""The loop that runs the scheduler's steps on the back ends, and the process that holds it. It deals in token ids."""
