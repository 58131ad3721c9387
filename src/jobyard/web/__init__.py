"""The dashboard and the report. They read the store, and never load the workflow."""
