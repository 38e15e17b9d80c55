# packaging/release defines `release_version` and `tree`.
# The binary is stripped already, and may be another architecture's. CentOS 7 reads no newer compression.
%global __os_install_post %{nil}
%global _build_id_links none
%global _binary_payload w9.gzdio

Name: mqrun
Version: %{release_version}
Release: 1
Summary: A supervisor for message consumers
License: Apache-2.0
AutoReqProv: no

%description
On a signal, running handlers finish, queues are handed over exactly, and resources close in order.

%install
cp -a %{tree}/. %{buildroot}

%files
/usr/bin/*
/usr/lib/systemd/system/*
/usr/share/bash-completion/completions/*
/usr/share/fish/vendor_completions.d/*
/usr/share/zsh/vendor-completions/*
/usr/share/mqrun
%doc /usr/share/doc/mqrun
%doc /usr/share/man/man1/*
%dir /etc/mqrun
%config(noreplace) /etc/mqrun/example.yaml
