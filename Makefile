# The commands that people type; CMakeLists.txt is the build. Each installs what it lacks.
# docs/testing.md says what each one checks.

INSTALL := scripts/install-packages.sh
CONFIGURE := cmake --preset release --log-level=WARNING
PEER := PYTHONPATH=tests .venv/peer/bin/python

.PHONY: nibble suites demo test test-long lint compare bench clean
# The targets share build/ and the package manager's lock. Ninja is parallel by itself.
.NOTPARALLEL:

nibble:
	@$(INSTALL) build
	$(CONFIGURE) -DNIBBLE_TESTS=OFF
	cmake --build build --target nibble

suites:
	@$(INSTALL) build suites
	$(CONFIGURE) -DNIBBLE_TESTS=ON
	cmake --build build

demo: nibble
	scripts/demo.sh

test: suites .venv/test/installed
	ctest --test-dir build --output-on-failure --no-tests=error --parallel $$(nproc)
	.venv/test/bin/pytest

test-long: nibble
	scripts/demo.sh --check
	$(MAKE) compare

lint: suites .venv/test/installed
	@$(INSTALL) lint
	scripts/lint.sh

compare: nibble .venv/peer/installed
	$(PEER) -m compare.mathematics.live

bench: nibble .venv/peer/installed
	@$(INSTALL) bench
	$(PEER) -m bench.side_by_side

clean:
	rm -rf build

.venv/test/installed: tests/requirements.txt
.venv/peer/installed: tests/compare/requirements.txt
.venv/test/installed .venv/peer/installed:
	@$(INSTALL) python
	python3 -m venv $(@D)
	$(@D)/bin/pip install --quiet --requirement $^
	touch $@
