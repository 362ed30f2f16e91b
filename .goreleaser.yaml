version: 2
project_name: berth

before:
  hooks:
    - go run ./tools/gendocs -package .package

builds:
  - id: berth
    main: ./cmd/berth
    env: [CGO_ENABLED=0]
    goos: [linux, darwin]
    goarch: [amd64, arm64]
    flags: [-trimpath]
    ldflags: &ldflags
      - -s -w -X github.com/berth/berth/internal/cli.version=v{{ .Version }}
  # CPU only, and needs no C library: for Alpine and scratch images.
  - id: static
    main: ./cmd/berth
    env: [CGO_ENABLED=0]
    goos: [linux]
    goarch: [amd64, arm64]
    flags: [-trimpath]
    tags: [berth_static]
    ldflags: *ldflags

archives:
  - id: berth
    ids: [berth]
    files: &files
      - LICENSE
      - README.md
      - src: .package/man/*
        dst: man
      - src: .package/completions/*
        dst: completions
  - id: static
    ids: [static]
    name_template: "berth-static_{{ .Version }}_{{ .Os }}_{{ .Arch }}"
    files: *files

nfpms:
  - ids: [berth]
    formats: [deb]
    description: Finds devices, loads models onto them, and queues jobs that share a GPU.
    homepage: https://github.com/berth/berth
    maintainer: The berth authors <maintainers@users.noreply.berth.example>
    license: MIT
    section: science
    dependencies: [libc6]
    contents:
      - src: .package/man/*
        dst: /usr/share/man/man1/
      - src: .package/completions/berth.bash
        dst: /usr/share/bash-completion/completions/berth
      - src: .package/completions/berth.zsh
        dst: /usr/share/zsh/vendor-completions/_berth
      - src: .package/completions/berth.fish
        dst: /usr/share/fish/vendor_completions.d/berth.fish
      - src: LICENSE
        dst: /usr/share/doc/berth/copyright

# The release workflow builds the wheels first, with tools/wheels.
checksum:
  extra_files: &wheels
    - glob: .package/wheels/*.whl

release:
  extra_files: *wheels
  github:
    owner: berth
    name: berth
