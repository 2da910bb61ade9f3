/* upload IPV4-ADDRESS PORT BYTES: sends so many zeros. Tests link it statically. */
#include <arpa/inet.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

int main(int argc, char **argv) {
    static char zeros[16384];
    struct sockaddr_in server = {.sin_family = AF_INET};
    if (argc != 4 || inet_pton(AF_INET, argv[1], &server.sin_addr) != 1)
        return 2;
    server.sin_port = htons(atoi(argv[2]));

    int stream = socket(AF_INET, SOCK_STREAM, 0);
    if (connect(stream, (struct sockaddr *)&server, sizeof server) != 0) {
        perror("connect");
        return 1;
    }
    for (size_t left = atol(argv[3]); left > 0;) {
        ssize_t sent = write(stream, zeros, left < sizeof zeros ? left : sizeof zeros);
        if (sent < 0) {
            perror("write");
            return 1;
        }
        left -= sent;
    }
    return 0;
}
