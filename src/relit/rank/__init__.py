"""Inside a rank: load the code, run the call, limit and measure memory, clean up."""
