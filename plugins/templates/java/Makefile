# The first build fetches TeaVM from Maven Central.
viflet.wasm: $(shell find src -type f) pom.xml Makefile
	@command -v mvn >/dev/null || { echo "mvn is missing; install Maven and a JDK, version 17 or later" >&2; exit 1; }
	@command -v javac >/dev/null || { echo "javac is missing; install a JDK, version 17 or later" >&2; exit 1; }
	mvn --batch-mode --quiet
	java -cp target/classes weir.Exports target/Viflet.wasm $@

.PHONY: clean
clean:
	rm -rf viflet.wasm target
