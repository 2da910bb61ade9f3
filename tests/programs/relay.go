// relay PORT ADDRESS:PORT: joins one client to a server. Between two sockets, io.Copy uses splice.
package main

import (
	"io"
	"net"
	"os"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func main() {
	listener := must(net.Listen("tcp4", ":"+os.Args[1]))
	os.Stdout.WriteString("ready\n")
	client := must(listener.Accept())
	server := must(net.Dial("tcp", os.Args[2]))
	go io.Copy(client, server)
	must(io.Copy(server, client))
}
