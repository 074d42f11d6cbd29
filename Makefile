# Each target first finds or installs what the build needs; see scripts/setup.

BINARY := target/release/fedmpi
# These let Open MPI 4 and 5 start three ranks on a small machine, and as root in a container.
MPI_LEAVE := OMPI_MCA_rmaps_base_oversubscribe=1 PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe \
	OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1

.PHONY: build setup demo test

build: setup
	cargo build --release --locked

setup:
	@scripts/setup

demo: build
	@rm -rf runs/demo
	@echo mpirun -n 3 $(BINARY) run experiments/demo.yaml
	@$(MPI_LEAVE) mpirun -n 3 $(BINARY) run experiments/demo.yaml

test: build
	cargo test --release --locked
