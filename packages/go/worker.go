package mqrun

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"sync"
)

// Worker has the hooks of a worker. Each may be left out.
type Worker struct {
	// Setup runs before the worker is ready.
	Setup func() error
	// Close runs after the last handler.
	Close func() error
	// Draining gets true when the consumer begins to drain, and false when it runs again. It must not block.
	Draining func(isDraining bool)
}

// Serve handles messages, each in a goroutine, until mqrun has no more.
func Serve(handle Handler) error {
	return Worker{}.Serve(handle)
}

// ServeBatches is like Serve, for a consumer with `batch`.
func ServeBatches(handle BatchHandler) error {
	return Worker{}.ServeBatches(handle)
}

// Serve is like the function of that name, with these hooks.
func (w Worker) Serve(handle Handler) error {
	return w.ServeBatches(singly(handle))
}

// ServeBatches is like the function of that name, with these hooks.
func (w Worker) ServeBatches(handle BatchHandler) error {
	// The real stdout is kept for answers, and fmt.Println goes to mqrun's log.
	answers := os.Stdout
	os.Stdout = os.Stderr
	if w.Setup != nil {
		if err := w.Setup(); err != nil {
			return err
		}
	}
	err := w.listen(handle, answers)
	if w.Close == nil {
		return err
	}
	closeErr := w.Close()
	if err == nil {
		return closeErr
	} else if closeErr != nil {
		return fmt.Errorf("%w, and then Close failed: %v", err, closeErr)
	}
	return err
}

func (w Worker) listen(handle BatchHandler, answers *os.File) error {
	// Each value is one Write, which os.File does not interleave with others.
	say := func(fields any) {
		if err := json.NewEncoder(answers).Encode(fields); err != nil {
			log.Fatalf("cannot answer mqrun: %v", err)
		}
	}
	// An earlier print may have left its line open.
	if _, err := answers.WriteString("\n"); err != nil {
		return err
	}
	say(map[string]any{"ready": true, "accepts": []string{"cancel", "drain"}})

	var cancels sync.Map
	var running sync.WaitGroup
	defer running.Wait()
	for lines := json.NewDecoder(os.Stdin); ; {
		var line incoming
		if err := lines.Decode(&line); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return fmt.Errorf("cannot read from mqrun: %w", err)
		}
		if line.Delivery != 0 {
			ctx, cancel := context.WithCancel(context.Background())
			cancels.Store(line.Delivery, cancel)
			running.Add(1)
			go func() {
				defer running.Done()
				defer cancel()
				defer cancels.Delete(line.Delivery)
				say(line.answer(attempt(ctx, handle, line.batch(say))))
			}()
		} else if cancel, isRunning := cancels.Load(line.Cancel); isRunning {
			cancel.(context.CancelFunc)()
		} else if line.Draining != nil && w.Draining != nil {
			w.Draining(*line.Draining)
		}
	}
}
