"""Workers in Slurm jobs, through Slurm's own commands and a folder that all nodes share.

    client ── sbatch ── batch script ── starter ── srun ── a keeper on each node ── agent

Inside an allocation the client runs the same script itself. Keepers tell the client about their agents in
files, so the controller is asked only about jobs that are waiting or in trouble.
"""

from relit.backends.slurm.backend import Slurm

__all__ = ["Slurm"]
