"""The capture format: the only thing that the recorder and the diagnoser share."""
