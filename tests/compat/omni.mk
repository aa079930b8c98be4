# vllm-omni's pins clash with ours, so its tests have a venv of their own, and start their stacks from the main one.
OMNI := .venv-omni/bin

.PHONY: test-omni

test-omni: .venv/installed .venv-omni/installed
	$(OMNI)/pytest --confcutdir=tests/compat/omni tests/compat/omni

# vllm's own requirements are several GB of CUDA, so it comes without them.
.venv-omni/installed: tests/compat/omni.mk tests/compat/omni/requirements.txt
	$(PYTHON) -m venv .venv-omni
	$(OMNI)/pip install -q --no-compile -r tests/compat/omni/requirements.txt
	$(OMNI)/pip install -q --no-compile --no-deps vllm==0.30.0 vllm-omni==0.30.0 cache-dit==1.5.0 \
		compressed-tensors==0.17.0 xgrammar==0.2.9 apache-tvm-ffi==0.1.11
	touch $@
