"""What the TCP and MPI channels share: their interface, algorithms and control messages."""
