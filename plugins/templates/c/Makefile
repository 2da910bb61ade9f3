CLANG ?= clang

viflet.wasm: $(wildcard *.c *.h) Makefile
	@command -v $(CLANG) >/dev/null || { echo "$(CLANG) is missing; install clang and lld" >&2; exit 1; }
	@command -v "$$($(CLANG) --target=wasm32 -print-prog-name=wasm-ld)" >/dev/null || \
		{ echo "wasm-ld is missing; install lld" >&2; exit 1; }
	$(CLANG) --target=wasm32 -O2 -Wall -Wextra -nostdlib -Wl,--no-entry,--stack-first -o $@ $(filter %.c,$^)

.PHONY: clean
clean:
	rm -f viflet.wasm
