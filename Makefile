# The commands that people type; CMakeLists.txt is the build. Each installs what it lacks.
# docs/internals/testing.md says what each one checks.

INSTALL := scripts/install-packages.sh
CONFIGURE := cmake --preset release --log-level=NOTICE
ASSEMBLE := PYTHONPATH=tests .venv/test/bin/python deploy/gpu-bundle/assemble.py
PEER := PYTHONPATH=tests .venv/peer/bin/python

.PHONY: nibble arrow emulated suites package wheel demo test test-long sanitized fuzz lint compare compare-experts compare-fp8 cute bench bench-text bench-wire bench-jobs bench-recovery bench-size gpu-estimate gpu-bundle gpu-bundle-proof clean
# The targets share build/ and the package manager's lock. Ninja is parallel by itself.
.NOTPARALLEL:

nibble:
	@$(INSTALL) build
	$(CONFIGURE) -DNIBBLE_TESTS=OFF
	cmake --build build

# With Parquet and Arrow files. From then on, plain `make` builds their module too.
arrow: .venv/arrow/installed nibble

emulated: nibble
	cmake --build build --target nibble-cuda-emulated

suites: .venv/arrow/installed
	@$(INSTALL) build suites
	$(CONFIGURE) -DNIBBLE_TESTS=ON
	cmake --build build

package: nibble
	@$(INSTALL) package
	rm -f build/*.deb
	cpack --config build/CPackConfig.cmake -B build

wheel: .venv/wheel/installed
	@$(INSTALL) build
	scripts/wheel.sh

demo: nibble
	scripts/demo.sh

test: suites .venv/test/installed
	@$(INSTALL) cluster
	ctest --test-dir build --output-on-failure --no-tests=error --parallel $$(nproc)
	.venv/test/bin/pytest --numprocesses $$(($$(nproc) + 1)) --maxprocesses 8 --dist loadfile

test-long: suites wheel .venv/test/installed
	@$(INSTALL) cluster package clean-root deployment measure
	.venv/test/bin/pytest tests/long
	ctest --test-dir build --output-on-failure --build-config long --tests-regex cuda_slabs
	SIMULATION_SEEDS=1000000 build/tests/unit/server_simulation
	scripts/demo.sh --check
	$(MAKE) sanitized
	$(MAKE) fuzz FUZZ_OPTIONS=-max_total_time=180
	$(MAKE) lint ANALYZER_NODES=225000
	$(MAKE) compare compare-experts compare-fp8 cute

sanitized: .venv/test/installed
	@$(INSTALL) build suites cluster
	scripts/sanitized.sh

# The same inputs on every run. Traced comparisons would bring in addresses, which vary.
FUZZ_OPTIONS := -seed=1 -runs=10000 -use_cmp=0
fuzz:
	@$(INSTALL) build suites fuzz
	tests/fuzz/run $(FUZZ_OPTIONS)

lint: suites .venv/test/installed
	@$(INSTALL) lint
	scripts/lint.sh

compare: nibble suites .venv/peer/installed
	$(PEER) -m compare.mathematics.live
	$(PEER) -m compare.preferences.live
	$(PEER) -m compare.training_api.live
	$(PEER) -m compare.templates.live
	$(PEER) -m compare.chats
	$(PEER) -m compare.data_sets
	$(PEER) -m compare.export
	$(PEER) -m compare.merged_text
	$(PEER) -m compare.adapter_kinds

compare-experts: nibble .venv/peer/installed
	$(PEER) -m compare.real_experts

compare-fp8: emulated .venv/peer/installed
	$(PEER) -m compare.fp8_arithmetic

cute: suites .venv/cute/installed
	tests/emulator/cute/check.sh .venv/cute build

bench: nibble .venv/peer/installed
	@$(INSTALL) bench
	$(PEER) -m bench.side_by_side

bench-text: arrow .venv/peer/installed
	$(PEER) -m bench.text

bench-wire: nibble .venv/test/installed
	@$(INSTALL) cluster
	PYTHONPATH=tests .venv/test/bin/python -m bench.wire
	PYTHONPATH=tests .venv/test/bin/python -m bench.load

bench-jobs: nibble .venv/test/installed
	PYTHONPATH=tests .venv/test/bin/python -m bench.jobs

bench-recovery: nibble .venv/test/installed
	PYTHONPATH=tests .venv/test/bin/python -m bench.recovery

bench-size: nibble .venv/test/installed
	PYTHONPATH=tests .venv/test/bin/python -m bench.big_model

gpu-estimate: suites .venv/test/installed
	PYTHONPATH=tests .venv/test/bin/python -m bench.gpu_estimate

gpu-bundle: nibble .venv/test/installed
	cmake --build build --target compare-runs
	rm -rf build/gpu-bundle
	$(ASSEMBLE) --output build/gpu-bundle

# Needs root. The emulated module goes into no other bundle than this one.
gpu-bundle-proof: emulated .venv/test/installed
	@$(INSTALL) clean-root
	cmake --build build --target compare-runs
	rm -rf build/emulated/gpu-bundle
	$(ASSEMBLE) --output build/emulated/gpu-bundle --module build/emulated/libnibble-cuda.so
	deploy/gpu-bundle/prove.sh build/emulated/gpu-bundle

clean:
	rm -rf build

# Only its C++ libraries and their headers are used, in the version that the wheel is built with.
.venv/arrow/installed: pyproject.toml
	@$(INSTALL) python
	python3 -m venv $(@D)
	$(@D)/bin/pip install --quiet $$(grep -o 'pyarrow==[0-9.]*' $<)
	touch $@

.venv/test/installed: tests/requirements.txt
.venv/peer/installed: tests/compare/requirements.txt
.venv/wheel/installed: python/requirements.txt
.venv/cute/installed: tests/emulator/cute/requirements.txt
# Only its headers are used.
.venv/cute/installed: export PIP_NO_DEPS := 1
.venv/test/installed .venv/peer/installed .venv/wheel/installed .venv/cute/installed:
	@$(INSTALL) python
	python3 -m venv $(@D)
	$(@D)/bin/pip install --quiet --requirement $^
	touch $@
