"""Filing: turn the events that a job logs into a rank's records.

A step of the job can afford only to note what happened: "a loader yielded this", "a model is about
to get that". A reader wants something else: the last few batches, each with its calls, ops and
faults. Filing leads from the one to the other, in four parts:

    events        what the recorder notes
    chunks        the bytes that come with an event, as tensors and numbers
    steps         which batch an event belongs to
    retention     which records stay on the disk

`event_writer` applies them to each event in turn. For example, the events Fetched, Called, Passed,
Fetched, Called become step 0, with a fetch, a call and an ops record, and step 1, with a fetch and
a call record.

Filing needs no torch and none of the job's objects, and all its state is plain data, a
`FilingState`. So it can lag behind the job, and if the job is killed, another process restores that
state and files the rest of the log, with the same result (`store.recovery`).
"""
