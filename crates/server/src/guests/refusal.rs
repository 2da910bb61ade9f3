//! Why a host would not let us set up a guest, and what its user can do about it.

use netweir_sys::Errno;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Step {
    Process,
    UserNamespace,
    IdMap,
    NetworkNamespace,
    Mounts,
    Sysctl,
    Veth,
    Filter,
    PacketSocket,
    Seccomp,
    Enter,
    Routes,
}

impl Step {
    fn action(self) -> &'static str {
        match self {
            Step::Process => "start the command's process",
            Step::UserNamespace => "make a user namespace",
            Step::IdMap => "map your user id",
            Step::NetworkNamespace => "make a network namespace",
            Step::Mounts => "set up the command's mounts",
            Step::Sysctl => "configure the guest's network in /proc/sys",
            Step::Veth => "make the guest's network interface",
            Step::Filter => "attach a packet filter",
            Step::PacketSocket => "open a packet socket",
            Step::Seccomp => "install a seccomp filter",
            Step::Enter => "enter the namespace",
            Step::Routes => "give the guest its addresses and routes",
        }
    }

    /// For `map_err`.
    pub(crate) fn failed<E: Into<std::io::Error>>(self) -> impl Fn(E) -> StepError {
        move |error| StepError { step: self, errno: error.into().raw_os_error().unwrap_or(libc::EIO) }
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct StepError {
    step: Step,
    errno: i32,
}

/// The host's settings that bear on a refusal.
#[derive(Default)]
struct Host {
    no_user_namespaces: bool,
    debian_switch_off: bool,
    apparmor_restricts: bool,
    under_seccomp: bool,
    old_kernel: bool,
}

impl Host {
    fn read() -> Host {
        let text = |path: &str| std::fs::read_to_string(path).unwrap_or_default();
        let is = |name: &str, value: &str| text(&format!("/proc/sys/{name}")).trim() == value;
        Host {
            no_user_namespaces: is("user/max_user_namespaces", "0"),
            debian_switch_off: is("kernel/unprivileged_userns_clone", "0"),
            apparmor_restricts: is("kernel/apparmor_restrict_unprivileged_userns", "1"),
            under_seccomp: text("/proc/self/status").contains("Seccomp:\t2"),
            old_kernel: super::link::kernel_version() < (5, 15),
        }
    }
}

impl StepError {
    /// One line with the cause and the fix.
    pub fn explain(self) -> String {
        self.explain_on(&Host::read())
    }

    fn explain_on(self, host: &Host) -> String {
        use Step::*;
        let errno = Errno::from_raw_os_error(self.errno);
        let denied = matches!(errno, Errno::PERM | Errno::ACCESS);
        let missing = matches!(errno, Errno::OPNOTSUPP | Errno::NOENT | Errno::AFNOSUPPORT | Errno::INVAL);
        let advice = match self.step {
            _ if host.old_kernel => "this kernel is too old; Netweir needs Linux 5.15 or later",
            _ if matches!(errno, Errno::MFILE | Errno::NFILE) => {
                "too many files are open; raise the limit with `ulimit -n`"
            }
            _ if errno == Errno::NOMEM => "the host is out of memory; free some and try again",
            Enter => {
                "it must be in a user namespace of yours; run weir as its owner, for podman under `podman unshare`"
            }
            Routes if errno == Errno::OPNOTSUPP => {
                "the kernel lacks routing rules; use one built with CONFIG_IP_MULTIPLE_TABLES"
            }
            Routes if !denied => "check the address, the netmask and the gateway",
            Process => "you have too many processes; end some, or raise `ulimit -u`",
            UserNamespace if host.no_user_namespaces => {
                "user namespaces are turned off; as root, run `sysctl -w user.max_user_namespaces=16384`"
            }
            UserNamespace if errno == Errno::NOSPC => {
                "too many exist, or they nest too deep; as root, raise `sysctl user.max_user_namespaces`"
            }
            UserNamespace if denied && host.debian_switch_off => {
                "they are reserved for root; as root, run `sysctl -w kernel.unprivileged_userns_clone=1`"
            }
            _ if denied && host.apparmor_restricts && !(self.step == UserNamespace && host.under_seccomp) => {
                "AppArmor restricts user namespaces; as root, give weir a profile with `userns,` (`weir doctor` prints one), \
                 or run `sysctl -w kernel.apparmor_restrict_unprivileged_userns=0`"
            }
            UserNamespace if host.under_seccomp => {
                "a seccomp profile, such as Docker's default, forbids it; start the container with \
                 `--security-opt seccomp=unconfined --security-opt apparmor=unconfined --security-opt systempaths=unconfined`"
            }
            UserNamespace if denied => {
                "a chroot or a security module forbids it; run weir outside the chroot, or allow user namespaces"
            }
            UserNamespace => "the kernel lacks user namespaces; use one built with CONFIG_USER_NS",
            NetworkNamespace if errno == Errno::NOSPC => {
                "too many exist; as root, raise `sysctl user.max_net_namespaces`"
            }
            Mounts if errno == Errno::NOSPC => "too many exist; as root, raise `sysctl user.max_mnt_namespaces`",
            IdMap | Sysctl if errno == Errno::NOENT => {
                "/proc is missing or belongs to another pid namespace; mount a new /proc"
            }
            IdMap | Sysctl if errno == Errno::ROFS => {
                "/proc/sys is read-only, as in a container; start it with `--security-opt systempaths=unconfined`"
            }
            Veth if missing => "the kernel has no veth driver; as root, run `modprobe veth`",
            Filter if missing => "the kernel lacks the ingress filter; as root, run `modprobe -a sch_ingress cls_bpf`",
            PacketSocket if missing => {
                "packet sockets are unavailable; as root, run `modprobe af_packet`, or add AF_PACKET to the service's RestrictAddressFamilies"
            }
            _ if denied => {
                "a security policy (SELinux, AppArmor or seccomp) forbids it; see the audit log, and allow it for weir"
            }
            _ => "the kernel refused; its log (`dmesg`) may say why",
        };
        format!("cannot {}: {}: {advice}", self.step.action(), super::command::describe(errno))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_refusal_names_its_own_fix() {
        let plain = Host::default;
        for (step, errno, host, fix) in [
            (
                Step::UserNamespace,
                libc::ENOSPC,
                Host { no_user_namespaces: true, ..plain() },
                "max_user_namespaces=16384",
            ),
            (
                Step::UserNamespace,
                libc::EPERM,
                Host { debian_switch_off: true, ..plain() },
                "unprivileged_userns_clone=1",
            ),
            (
                Step::UserNamespace,
                libc::EPERM,
                Host { under_seccomp: true, apparmor_restricts: true, ..plain() },
                "seccomp=unconfined",
            ),
            (Step::UserNamespace, libc::EPERM, plain(), "chroot"),
            (Step::IdMap, libc::EPERM, Host { apparmor_restricts: true, ..plain() }, "AppArmor restricts"),
            (Step::NetworkNamespace, libc::ENOSPC, plain(), "max_net_namespaces"),
            (Step::Sysctl, libc::EROFS, plain(), "systempaths=unconfined"),
            (Step::Veth, libc::EOPNOTSUPP, plain(), "modprobe veth"),
            (Step::Filter, libc::ENOENT, plain(), "cls_bpf"),
            (Step::PacketSocket, libc::EAFNOSUPPORT, plain(), "af_packet"),
            (Step::Seccomp, libc::EINVAL, Host { old_kernel: true, ..plain() }, "5.15"),
        ] {
            let message = StepError { step, errno }.explain_on(&host);
            assert!(message.contains(fix) && !message.contains('\n'), "{message}");
        }
    }
}
