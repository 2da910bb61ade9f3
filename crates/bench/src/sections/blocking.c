/* blocking ADDRESS PORT up|down UNTIL: the plainest client, which is what trickle can limit.
 * It prints the time and size of each read. UNTIL is in seconds of the monotonic clock. */
#include <arpa/inet.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

int main(int count, char **words) {
    static char buffer[16384];
    if (count != 5)
        return 2;
    struct sockaddr_in server = {.sin_family = AF_INET, .sin_port = htons(atoi(words[2]))};
    server.sin_addr.s_addr = inet_addr(words[1]);
    int stream = socket(AF_INET, SOCK_STREAM, 0);
    if (connect(stream, (struct sockaddr *)&server, sizeof server) != 0) {
        perror("connect");
        return 1;
    }
    int up = strcmp(words[3], "up") == 0;
    for (double until = atof(words[4]); now() < until;) {
        ssize_t length = up ? write(stream, buffer, sizeof buffer) : read(stream, buffer, sizeof buffer);
        if (length <= 0) {
            perror("the connection ended");
            return 1;
        }
        if (!up)
            printf("%f %zd\n", now(), length);
    }
    return 0;
}
