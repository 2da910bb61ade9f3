TARGET := wasm32-unknown-unknown

viflet.wasm: $(shell find src sdk -type f) Cargo.toml Makefile
	@command -v cargo >/dev/null || { echo "cargo is missing; install Rust with rustup" >&2; exit 1; }
	@test -d "$$(rustc --print target-libdir --target $(TARGET))" || \
		{ echo "Rust's wasm32 library is missing; run: rustup target add $(TARGET)" >&2; exit 1; }
	RUSTFLAGS='-C link-arg=-zstack-size=65536' cargo build --release --target $(TARGET) --target-dir target
	cp target/$(TARGET)/release/viflet.wasm $@

.PHONY: clean
clean:
	rm -rf viflet.wasm target
