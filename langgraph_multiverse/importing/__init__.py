"""Making a run of any record, by running today's graph on its inputs and serving it the record's answers."""
