// Package mqrun is for writing a worker for mqrun.
package mqrun

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"time"
)

// Message is what a handler gets. A test can make its own.
type Message struct {
	ID         string            `json:"id"`
	Topic      string            `json:"topic"`
	Tag        string            `json:"tag"`
	Keys       []string          `json:"keys"`
	Attempt    int               `json:"attempt"`
	SentAt     time.Time         `json:"sent_at"`
	Properties map[string]string `json:"properties"`
	Body       []byte            `json:"body_base64"`

	followUps []Outgoing
	log       func(level Level, text string)
}

// Outgoing is a follow-up message. Only Topic is needed.
type Outgoing struct {
	Topic string `json:"topic"`
	Body  []byte `json:"body_base64"`
	// Broker is the consumer's by default.
	Broker     string            `json:"broker,omitempty"`
	Tag        string            `json:"tag,omitempty"`
	Keys       []string          `json:"keys,omitempty"`
	Properties map[string]string `json:"properties,omitempty"`
	Delay      time.Duration     `json:"-"`
	// Exchange and RoutingKey are for RabbitMQ.
	Exchange   string `json:"exchange,omitempty"`
	RoutingKey string `json:"routing_key,omitempty"`
}

// Level is that of a log event.
type Level string

// The levels of mqrun's log.
const (
	Debug Level = "debug"
	Info  Level = "info"
	Warn  Level = "warn"
	Error Level = "error"
)

// JSON decodes the body into v. Its error dead-letters the message, since no retry would change the body.
func (m *Message) JSON(v any) error {
	if err := json.Unmarshal(bytes.TrimPrefix(m.Body, []byte("\ufeff")), v); err != nil {
		return Dead(fmt.Errorf("the body is not the expected JSON: %w", err))
	}
	return nil
}

// Send has mqrun send this once the handler has succeeded, and before the ack. It is not safe for concurrent use.
func (m *Message) Send(followUp Outgoing) {
	m.followUps = append(m.followUps, followUp)
}

// Logf writes one event to mqrun's log, with this message's id.
func (m *Message) Logf(level Level, format string, args ...any) {
	if m.log == nil {
		log.Printf(format, args...)
		return
	}
	m.log(level, fmt.Sprintf(format, args...))
}

type verdict struct {
	cause   error
	outcome string
	delay   time.Duration
}

func (v verdict) Error() string { return fmt.Sprint(v.cause) }
func (v verdict) Unwrap() error { return v.cause }

// Dead wraps an error so that it dead-letters the message now. Any other error retries it. Nil stays nil.
func Dead(err error) error {
	if err == nil {
		return nil
	}
	return verdict{cause: err, outcome: "dead"}
}

// RetryAfter wraps an error so that the retry comes after this delay, in place of the consumer's backoff. Nil stays nil.
func RetryAfter(delay time.Duration, err error) error {
	if err == nil {
		return nil
	}
	return verdict{cause: err, outcome: "retry", delay: delay}
}

// Errors is what a batch handler returns to give each message a result of its own. A nil among them is an ack.
type Errors []error

func (e Errors) Error() string { return fmt.Sprint([]error(e)) }

// Result is what mqrun is told about one message.
type Result struct {
	// Outcome is "ack", "retry" or "dead".
	Outcome string
	Err     error
	Delay   time.Duration
	Send    []Outgoing
}

func resultOf(m *Message, err error) Result {
	if err == nil {
		return Result{Outcome: "ack", Send: m.followUps}
	}
	said := verdict{outcome: "retry"}
	errors.As(err, &said)
	return Result{Outcome: said.outcome, Err: err, Delay: said.delay}
}
