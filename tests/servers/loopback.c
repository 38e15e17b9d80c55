/* Preloaded into RocketMQ, some of whose ports have no setting for their address: binds them to the loopback. */
#define _GNU_SOURCE
#include <netinet/in.h>
#include <sys/syscall.h>
#include <unistd.h>

int bind(int socket, __CONST_SOCKADDR_ARG address, socklen_t size) {
  const struct sockaddr_in *asked = address.__sockaddr_in__;
  if (asked->sin_family != AF_INET || asked->sin_addr.s_addr != htonl(INADDR_ANY)) {
    return syscall(SYS_bind, socket, asked, size);
  }
  struct sockaddr_in local = *asked;
  local.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  return syscall(SYS_bind, socket, &local, sizeof local);
}
