"""The controller: one state machine for attempts and their recovery. No I/O."""
