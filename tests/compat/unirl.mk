# UniRL needs Python 3.12 and an older transformers than the main venv has, so its tests have an environment of their own.
UNIRL := .venv-unirl/bin
UNIRL_TESTS := $(UNIRL)/python -m pytest --confcutdir=tests/compat/unirl tests/compat/unirl

.PHONY: test-unirl test-unirl-slow

test-unirl: .venv-unirl/installed
	$(UNIRL_TESTS) -m "not slow"

# A job for each family, and jobs on two workers.
test-unirl-slow: .venv-unirl/installed
	$(UNIRL_TESTS) -m slow

# conda-forge has that Python, and a build of torch for it without several GB of CUDA.
.venv-unirl/installed: tests/compat/unirl.mk tests/compat/unirl/requirements.txt pyproject.toml
	rm -rf .venv-unirl
	micromamba create -q -y -p $(CURDIR)/.venv-unirl -c conda-forge python=3.12 pip 'pytorch=2.13.0=cpu*' torchvision
	$(UNIRL)/python -m pip install -q --no-compile -r tests/compat/unirl/requirements.txt -e .
	touch $@
