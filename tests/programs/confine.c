/* confine docker|apparmor COMMAND...: runs COMMAND as a restrictive host would.
 *
 * docker:   no new namespace, as under Docker's default seccomp profile.
 * apparmor: a user namespace can be made but not set up, as on Ubuntu 24.04.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#define LOAD(field) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field))
#define FAIL(error) BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | (error))
#define ALLOW BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)
#define IF(call, skip) BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, (call), 0, (skip))
#define REFUSE(call, error) IF(call, 1), FAIL(error)
#define REFUSE_FLAGS(call, flags) \
    IF(call, 4), LOAD(args[0]), BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, (flags), 0, 1), \
        FAIL(EPERM), ALLOW

int main(int argc, char **argv) {
    if (argc < 3)
        return 2;
    int docker = strcmp(argv[1], "docker") == 0;
    unsigned owned = CLONE_NEWNET | CLONE_NEWNS;
    struct sock_filter rules[] = {
        LOAD(nr),
        REFUSE(SYS_clone3, ENOSYS),
        REFUSE(SYS_mount, EPERM),
        REFUSE(SYS_open_tree, EPERM),
        REFUSE(SYS_fsopen, EPERM),
        REFUSE(SYS_setns, EPERM),
        REFUSE_FLAGS(SYS_unshare, docker ? owned | CLONE_NEWUSER : owned),
        REFUSE_FLAGS(SYS_clone, docker ? owned | CLONE_NEWUSER : 0),
        ALLOW,
    };
    struct sock_fprog filter = {sizeof rules / sizeof *rules, rules};
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
        prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) == 0)
        execvp(argv[2], argv + 2);
    perror("confine");
    return 2;
}
