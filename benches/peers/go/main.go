// The Apache Go client, doing what mqrun does in the benchmarks. MODE is default or tuned.
//
//	count NAMESRV TOPIC GROUP COUNT MODE   exits after COUNT messages
//	drill NAMESRV TOPIC MODE               20 ms for each message, written down in `ledger`
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"os/signal"
	"strconv"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/apache/rocketmq-client-go/v2/consumer"
	"github.com/apache/rocketmq-client-go/v2/primitive"
	"github.com/apache/rocketmq-client-go/v2/rlog"
)

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func consume(group string, option consumer.Option, handler func([]*primitive.MessageExt)) {
	ctx, cancel := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer cancel()
	client := must(consumer.NewPushConsumer(option, consumer.WithGroupName(group),
		consumer.WithNameServer(os.Args[2:3]), consumer.WithConsumeFromWhere(consumer.ConsumeFromFirstOffset)))
	must(0, client.Subscribe(os.Args[3], consumer.MessageSelector{},
		func(_ context.Context, messages ...*primitive.MessageExt) (consumer.ConsumeResult, error) {
			handler(messages)
			return consumer.ConsumeSuccess, nil
		}))
	must(0, client.Start())
	fmt.Println("running")
	<-ctx.Done()
	must(0, client.Shutdown())
}

func main() {
	rlog.SetLogLevel("fatal")
	if os.Args[1] == "drill" {
		ledger := must(os.OpenFile("ledger", os.O_APPEND|os.O_CREATE|os.O_WRONLY, 0o644))
		consume(os.Args[3], consumer.WithConsumeGoroutineNums(16), func(messages []*primitive.MessageExt) {
			must(fmt.Fprintf(ledger, "begin %s %d\n", messages[0].Body, time.Now().UnixMilli()))
			time.Sleep(20 * time.Millisecond)
			must(fmt.Fprintf(ledger, "end %s %d\n", messages[0].Body, time.Now().UnixMilli()))
		})
		return
	}
	var left atomic.Int64
	left.Store(must(strconv.ParseInt(os.Args[5], 10, 64)))
	batch := map[string]int{"default": 1, "tuned": 32}[os.Args[6]]
	consume(os.Args[4], consumer.WithConsumeMessageBatchMaxSize(batch), func(messages []*primitive.MessageExt) {
		if left.Add(-int64(len(messages))) <= 0 {
			os.Exit(0)
		}
	})
}
