# For those who build their own image. `cargo xtask dist` makes the same one with no Docker engine.
FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN RUSTFLAGS="-C target-feature=+crt-static" CARGO_PROFILE_RELEASE_STRIP=symbols CARGO_PROFILE_RELEASE_CODEGEN_UNITS=1 \
    cargo install --locked --path winseal --target host-tuple --root /built

FROM scratch
COPY --from=build /built/bin/winseal /usr/bin/winseal
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
USER 64222:64222
ENTRYPOINT ["/usr/bin/winseal"]
