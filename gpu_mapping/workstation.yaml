# One machine. Each list gives the number of ranks on GPU 0, GPU 1, and so on; rank 0 takes the first place.
# Rank 0 aggregates in host memory, so the worker beside it has the whole GPU.

# mpirun -n 2
mapping_default:
  workstation: [2]

# mpirun -n 3
two_gpus:
  workstation: [2, 1]

# mpirun -n 2, leaving GPU 0 to the display
second_gpu:
  workstation: [0, 2]
