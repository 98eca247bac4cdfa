# `cargo xtask dist` defines the version, and the tree of files that is packaged as it is.
%global __os_install_post %{nil}
%global _build_id_links none
%global _build_name_fmt %%{NAME}-%%{VERSION}-%%{RELEASE}.%%{ARCH}.rpm
%global _buildhost localhost
%global _binary_payload w6.xzdio

Name: winseal
Version: %{winseal_version}
Release: 1
Summary: Tamper-evident audit logger
License: MIT OR Apache-2.0
AutoReqProv: no
Requires: systemd >= 247

%description
eBPF probes seal each recorded system call in the kernel under a one-time key.
The records are streamed over SSH to an append-only server, and a verifier
says whether the log is whole, and where it is not.

%install
cp --archive %{tree}/. %{buildroot}
mv %{buildroot}/usr/share/zsh/vendor-completions %{buildroot}/usr/share/zsh/site-functions

%post
systemd-sysusers winseal.conf
# No unit can start before it has keys, so none is enabled here.
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload
    systemctl try-restart winseal-server.service winseal-agent.service \
        winseal-archive.service winseal-prune.service winseal-witness.service winseal-verify.service || true
fi

%preun
if [ "$1" = 0 ] && [ -d /run/systemd/system ]; then
    systemctl disable --now winseal-agent.service winseal-server.service \
        winseal-archive.service winseal-prune.service winseal-witness.service winseal-verify.service
fi

%postun
# Logs and keys stay: they are evidence.
if [ "$1" = 0 ] && [ -d /run/systemd/system ]; then
    systemctl daemon-reload
fi

%files
%dir /etc/winseal
%config(noreplace) /etc/winseal/*.toml
%config(noreplace) /etc/winseal/*.env
/usr/bin/winseal
/usr/lib/systemd/system/*
/usr/lib/sysusers.d/*
/usr/share/bash-completion/completions/*
/usr/share/fish/vendor_completions.d/*
/usr/share/zsh/site-functions/*
%license /usr/share/doc/winseal
%doc /usr/share/man/man1/*
