# Builds the example plug-ins into target/plugins. `make c`, `make rust` and `make java` build one language's.

OUT := $(abspath ../target/plugins)
BUILD := $(OUT)/build
CLANG ?= clang

C := $(patsubst %,$(OUT)/%.wasm,drr echo queue-c rewrite)
RUST := $(patsubst %,$(OUT)/%.wasm,codel digest forward priority queue relay)
JAVA := $(patsubst %,$(OUT)/%.wasm,priority-java queue-java)

.PHONY: all c rust java lint clean
.DELETE_ON_ERROR:
all: c rust java
c: $(C)
rust: $(RUST)
java: $(JAVA)

define compile-c
@mkdir -p $(OUT)
$(CLANG) --target=wasm32 -O2 -Wall -Wextra -nostdlib -Wl,--no-entry,--stack-first,--strip-all -Ic -o $@ $<
endef

$(OUT)/queue-c.wasm: templates/c/viflet.c c/weir.h Makefile
	$(compile-c)

$(OUT)/%.wasm: examples/%.c c/weir.h Makefile
	$(compile-c)

CARGO := RUSTFLAGS='-C link-arg=-zstack-size=65536' CARGO_TARGET_DIR=$(BUILD) cargo
CARGO_FLAGS := --quiet --locked --release --target wasm32-unknown-unknown

$(RUST) &: $(wildcard Cargo.* */Cargo.toml sdk/src/*.rs examples/*.rs) templates/rust/lib.rs Makefile
	$(CARGO) build $(CARGO_FLAGS) --examples
	cp $(RUST:$(OUT)/%=$(BUILD)/wasm32-unknown-unknown/release/examples/%) $(OUT)

# Each is built in a project like those of `weir viflet new`. Two Mavens must not fill one cache at once.
define compile-java
rm -rf $(BUILD)/java && mkdir -p $(BUILD)/java/src
cp java/pom.xml $(BUILD)/java && cp -R $< java/weir $(BUILD)/java/src
MAVEN_OPTS="-XX:TieredStopAtLevel=1 -XX:+UseSerialGC $$MAVEN_OPTS" \
	mvn --batch-mode --quiet --file $(BUILD)/java -Dsmall=true -Dmain=$(basename $(<F))
java -cp $(BUILD)/java/target/classes weir.Exports $(BUILD)/java/target/$(basename $(<F)).wasm $@
endef

$(OUT)/queue-java.wasm: templates/java/Viflet.java $(wildcard java/weir/*) java/pom.xml
	$(compile-java)

$(OUT)/priority-java.wasm: examples/Priority.java $(wildcard java/weir/*) java/pom.xml | $(OUT)/queue-java.wasm
	$(compile-java)

lint:
	cargo fmt --all --check
	$(CARGO) clippy $(CARGO_FLAGS) --lib --examples -- -D warnings

clean:
	rm -rf $(OUT)
