// The conformance suite's worker. Each body says what to do, and a success sends an echo of the message.
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"sync/atomic"
	"time"

	"mqrun"
)

var draining atomic.Bool

func handle(ctx context.Context, m *mqrun.Message) error {
	switch verb, isFirst := string(m.Body), m.Attempt == 1; {
	case verb == "later" && isFirst:
		return mqrun.RetryAfter(time.Second, errors.New("not yet"))
	case verb == "throw" && isFirst:
		panic("it broke")
	case verb == "dead":
		return fmt.Errorf("wrapped: %w", mqrun.Dead(errors.New("told to die")))
	case verb == "json":
		return m.JSON(new(any))
	case verb == "drain", verb == "hang" && isFirst:
		m.Logf(mqrun.Warn, "it waits")
		for !(verb == "drain" && draining.Load()) {
			select {
			case <-ctx.Done():
				return ctx.Err()
			case <-time.After(10 * time.Millisecond):
			}
		}
	}
	seen := map[string]any{"id": m.ID, "topic": m.Topic, "attempt": m.Attempt, "pid": os.Getpid()}
	seen["sent_at"] = m.SentAt.UnixMilli()
	for name, value := range seen {
		m.Properties[name] = fmt.Sprint(value)
	}
	m.Send(mqrun.Outgoing{Topic: "echoes", Body: m.Body, Tag: m.Tag, Keys: m.Keys, Properties: m.Properties})
	fmt.Println(`{"ready": true} is only a print`)
	return nil
}

func handleBatch(ctx context.Context, batch []*mqrun.Message) error {
	if last := len(batch) - 1; string(batch[0].Body) == "sort" {
		batch[0], batch[last] = batch[last], batch[0]
	}
	var each mqrun.Errors
	for _, m := range batch {
		if len(batch) > 1 && string(m.Body) == "whole" {
			return errors.New("the batch broke")
		}
		each = append(each, handle(ctx, m))
	}
	return each
}

func saying(text string) func() error {
	return func() error {
		_, err := fmt.Println(text)
		return err
	}
}

func main() {
	worker := mqrun.Worker{Setup: saying("set up"), Close: saying("closed"), Draining: func(isDraining bool) {
		fmt.Println("draining is", isDraining)
		draining.Store(isDraining)
	}}
	var err error
	if os.Getenv("BATCH") == "" {
		err = worker.Serve(handle)
	} else {
		err = worker.ServeBatches(handleBatch)
	}
	if err != nil {
		log.Fatal(err)
	}
}
