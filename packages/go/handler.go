package mqrun

import (
	"context"
	"errors"
	"fmt"
	"runtime/debug"
)

// Handler acks a message by returning nil. ctx is cancelled when its timeout or the grace period is over.
type Handler func(ctx context.Context, m *Message) error

// BatchHandler returns nil to ack all, Errors for a result each, or any other error to fail the batch as a whole.
type BatchHandler func(ctx context.Context, batch []*Message) error

// Run is for a unit test. It runs a handler as a worker would.
func Run(ctx context.Context, handle Handler, m *Message) Result {
	results, _ := attempt(ctx, singly(handle), []*Message{m})
	return results[0]
}

// RunBatch is like Run, for a batch handler.
func RunBatch(ctx context.Context, handle BatchHandler, batch []*Message) []Result {
	results, _ := attempt(ctx, handle, batch)
	return results
}

func singly(handle Handler) BatchHandler {
	return func(ctx context.Context, batch []*Message) error {
		// mqrun runs the messages of a batch that fails one at a time, so this mistake loses nothing.
		if len(batch) > 1 {
			return errors.New("this consumer has `batch`, so call ServeBatches")
		}
		return Errors{handle(ctx, batch[0])}
	}
}

func attempt(ctx context.Context, handle BatchHandler, batch []*Message) (results []Result, failedAsWhole bool) {
	given := append([]*Message(nil), batch...)
	err := call(ctx, handle, given)
	// Errors that are wrapped may be those of something else, so they acknowledge nothing.
	each, hasEach := err.(Errors)
	if hasEach && len(each) != len(batch) {
		err = fmt.Errorf("the handler returned %d results for %d messages", len(each), len(batch))
		hasEach = false
	} else if hasEach && each.hasFailure() && !isSame(given, batch) {
		err = errors.New("the handler changed its slice, so nobody can tell which messages have failed")
		hasEach = false
	}
	for i, m := range batch {
		if hasEach {
			err = each[i]
		}
		results = append(results, resultOf(m, err))
	}
	return results, !hasEach && err != nil
}

func (e Errors) hasFailure() bool {
	for _, err := range e {
		if err != nil {
			return true
		}
	}
	return false
}

func isSame(one, other []*Message) bool {
	for i := range one {
		if one[i] != other[i] {
			return false
		}
	}
	return true
}

func call(ctx context.Context, handle BatchHandler, batch []*Message) (err error) {
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("panic: %v", cause)
			batch[0].Logf(Error, "%v\n%s", err, debug.Stack())
		}
	}()
	return handle(ctx, batch)
}
